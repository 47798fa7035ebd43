"""The stand-in for NVRTC's version query."""


def getVersion():
    return 0, 0
