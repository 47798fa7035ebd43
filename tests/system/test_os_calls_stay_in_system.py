"""Only the `system` package uses interfaces that are specific to an operating system."""

import re
from pathlib import Path

import shoal

PACKAGE = Path(shoal.__file__).parent
OS_SPECIFIC = re.compile(
    r"\b(import|from) (fcntl|resource|platform|platformdirs)\b|\bsys\.platform\b|/proc/|/sys/|CDLL\(None"
    r"|\bos\.(name\b|sched_|sysconf|memfd|getloadavg)|\.madvise\(|\bmmap\.(MAP|PROT)_"
)


def test_only_the_system_package_knows_the_operating_system():
    paths = [path for path in PACKAGE.rglob("*.py") if not path.is_relative_to(PACKAGE / "system")]
    found = {str(path.relative_to(PACKAGE)) for path in paths if OS_SPECIFIC.search(path.read_text())}
    assert not found
