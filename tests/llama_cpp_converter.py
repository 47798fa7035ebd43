"""Converts transformers checkpoints to GGUF with llama.cpp's own converter.

The converter needs its own copy of the `gguf` package, so it runs in a process of its own, which serves many
conversions because its imports are slow. Run as a script, this file is that process.
"""

import contextlib
import json
import subprocess
import sys
from pathlib import Path


@contextlib.contextmanager
def converter(source):
    """Yield a function that converts a checkpoint's folder to a float32 GGUF file, without a tokenizer."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, __file__, source], **pipes) as process:

        def convert(folder, path):
            print(json.dumps([str(folder), str(path)]), file=process.stdin, flush=True)
            assert process.stdout.readline() == "converted\n", "llama.cpp's converter failed"
            return path

        yield convert


def serve(source):
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion
    import gguf
    import torch

    for line in sys.stdin:
        folder, path = map(Path, json.loads(line))
        try:
            with contextlib.redirect_stdout(sys.stderr), torch.inference_mode():
                settings = conversion.ModelBase.load_hparams(folder, False)
                name = conversion.get_model_architecture(settings, conversion.ModelType.TEXT)
                # The converter knows this model only by the name of its multimodal class.
                name = name.replace("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration")
                model = conversion.get_model_class(name)(folder, gguf.LlamaFileType.ALL_F32, path)
                # The converter recognises only the tokenizers of published models.
                model.set_vocab = lambda model=model: model.gguf_writer.add_tokenizer_model("none")
                model.write()
            print("converted", flush=True)
        except Exception:
            sys.excepthook(*sys.exc_info())
            print("failed", flush=True)


if __name__ == "__main__":
    serve(sys.argv[1])
