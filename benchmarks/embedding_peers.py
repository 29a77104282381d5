"""One peer of embeddings.py, inside the peers' environment: ENGINE MODEL THREADS FOLDER LLAMA_CPP.

A line of texts comes in. The seconds that they took go out, and their vectors go to a file.
"""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from embedding_texts import mixed_lengths

Encode = Callable[[list[str], int], np.ndarray]  # texts, and how many to run at a time
INPUTS = ("input_ids", "attention_mask")


class Peer:
    def __init__(self, model: Path, threads: int, folder: Path, llama_cpp: Path) -> None:
        self.model, self.threads, self.folder, self.llama_cpp = model, threads, folder, llama_cpp
        self.tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()

    def sentence_transformers(self) -> Encode:
        import torch
        from sentence_transformers import SentenceTransformer

        torch.set_num_threads(self.threads)
        model = SentenceTransformer(str(self.model), device="cpu")
        return lambda texts, size: model.encode(texts, batch_size=size, show_progress_bar=False)

    def onnxruntime(self) -> Encode:
        """With its transformer fusions, then dynamic int8, with a scale for each channel."""
        import onnxruntime

        if not (file := self.folder / "int8.onnx").exists():
            from onnx import TensorProto
            from onnxruntime.quantization import quantize_dynamic
            from onnxruntime.transformers.optimizer import optimize_model

            config = json.loads((self.model / "config.json").read_text())
            shape = (config["num_attention_heads"], config["hidden_size"])
            fused = optimize_model(str(self._onnx()), "bert", *shape, opt_level=0)
            if not fused.get_fused_operator_statistics()["Attention"]:
                raise SystemExit("ONNX Runtime did not fuse attention, so it is no fair peer")
            fused.save_model_to_file(str(self.folder / "fused.onnx"))
            extra = {"DefaultTensorType": TensorProto.FLOAT}
            linears = ["MatMul", "Attention"]
            quantize_dynamic(
                self.folder / "fused.onnx", file, linears, per_channel=True, extra_options=extra
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = self.threads
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        return self._padded(lambda inputs: session.run(None, inputs)[0])

    def openvino(self) -> Encode:
        """Static int8, from NNCF's preset for transformers, as sentence-transformers exports it."""
        import openvino

        if not (file := self.folder / "int8.xml").exists():
            import nncf

            sample = mixed_lengths(self.tokenizer, 32, 12, 128)
            ids = [[encoding.ids] for encoding in self.tokenizer.encode_batch(sample)]
            quantized = nncf.quantize(
                openvino.Core().read_model(self._onnx()),
                nncf.Dataset([*map(_pad, ids)]),
                model_type=nncf.ModelType.TRANSFORMER,
                subset_size=len(ids),
            )
            openvino.save_model(quantized, file, compress_to_fp16=False)
        properties = {"INFERENCE_NUM_THREADS": self.threads, "PERFORMANCE_HINT": "LATENCY"}
        request = openvino.compile_model(file, "CPU", properties).create_infer_request()
        return self._padded(lambda inputs: request.infer(inputs, share_outputs=True)[0])

    def llamacpp(self) -> Encode:
        """Q8_0, with each batch's sequences packed."""
        source, programs = self.llama_cpp, self.llama_cpp / "build/bin"
        file, library = self.folder / "q8_0.gguf", self.folder / "llamacpp_embed.so"
        if not file.exists():
            converter = (sys.executable, source / "convert_hf_to_gguf.py", self.model)
            _run(*converter, "--outtype", "q8_0", "--outfile", file)
        if not library.exists():
            _run(
                *("c++", "-O2", "-shared", "-fPIC", Path(__file__).with_name("llamacpp_embed.cpp")),
                *(f"-I{source}/include", f"-I{source}/ggml/include", f"-L{programs}", "-lllama"),
                *(f"-Wl,-rpath,{programs}", "-o", library),
            )
        llama = ctypes.CDLL(str(library))
        width = llama.load(bytes(file), self.threads)

        def run(batch: list[list[int]]) -> np.ndarray:
            tokens, lengths = np.concatenate(batch, dtype="i"), np.array([*map(len, batch)], "i")
            vectors = np.empty((len(batch), width), "f")
            if llama.embed(tokens.ctypes, lengths.ctypes, len(batch), vectors.ctypes):
                raise RuntimeError("llama_decode failed")
            return vectors

        return self._sorted(run)

    def _onnx(self) -> Path:
        import torch
        from transformers import AutoModel

        if (file := self.folder / "float32.onnx").exists():
            return file
        model = AutoModel.from_pretrained(self.model, attn_implementation="eager")

        class HiddenStates(torch.nn.Module):
            """With attention in the form that ONNX Runtime's fusion looks for."""

            def __init__(self) -> None:
                super().__init__()
                self.model = model

            def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
                added = (1.0 - mask.unsqueeze(1).unsqueeze(2).float()) * -10000.0
                x = model.embeddings(input_ids=ids, token_type_ids=torch.zeros_like(ids))
                for layer in model.encoder.layer:
                    x = layer.attention.output(attend(layer.attention.self, x, added), x)
                    x = layer.output(layer.intermediate(x), x)
                return x

        def attend(own: torch.nn.Module, x: torch.Tensor, added: torch.Tensor) -> torch.Tensor:
            size = own.attention_head_size
            parts = (own.query(x), own.key(x), own.value(x))
            shape = (own.num_attention_heads, size)
            q, k, v = (part.view(part.size()[:-1] + shape).permute(0, 2, 1, 3) for part in parts)
            weights = (q @ k.transpose(-1, -2) / size**0.5 + added).softmax(-1)
            y = (weights @ v).permute(0, 2, 1, 3).contiguous()
            return y.view((*y.size()[:-2], own.all_head_size))

        example = tuple(map(torch.tensor, _pad([[5, 6, 7], [5]]).values()))
        axes = {name: {0: "texts", 1: "tokens"} for name in INPUTS}
        torch.onnx.export(
            HiddenStates().eval(),
            example,
            file,
            input_names=[*INPUTS],
            dynamic_axes=axes,
            dynamo=False,
        )
        return file

    def _padded(self, hidden_states: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Encode:
        def run(batch: list[list[int]]) -> np.ndarray:
            states = hidden_states(_pad(batch))
            return np.array([x[: len(ids)].mean(0) for x, ids in zip(states, batch, strict=True)])

        return self._sorted(run)

    def _sorted(self, run: Callable[[list[list[int]]], np.ndarray]) -> Encode:
        def encode(texts: list[str], size: int) -> np.ndarray:
            ids = [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]
            order = np.argsort([*map(len, ids)])
            batches = ([ids[i] for i in order[at : at + size]] for at in range(0, len(ids), size))
            return np.concatenate([*map(run, batches)])[np.argsort(order)]

        return encode


def _pad(batch: list[list[int]]) -> dict[str, np.ndarray]:
    ids, mask = np.zeros((2, len(batch), max(map(len, batch))), np.int64)
    for row, tokens in enumerate(batch):
        ids[row, : len(tokens)], mask[row, : len(tokens)] = tokens, 1
    return dict(zip(INPUTS, (ids, mask), strict=True))


def _run(*command: object) -> None:
    subprocess.run([*map(str, command)], check=True, stdout=sys.stderr)


def main() -> None:
    os.environ |= {"CI": "true", "NNCF_CI": "1"}  # which turn OpenVINO's telemetry off
    engine, model, threads, folder, llama_cpp = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr):
        encode = getattr(Peer(Path(model), int(threads), Path(folder), Path(llama_cpp)), engine)()
    print("ready", flush=True)

    def timed(texts: list[str], size: int) -> tuple[float, np.ndarray]:
        started = time.perf_counter()
        vectors = encode(texts, size)
        return time.perf_counter() - started, vectors

    for job in map(json.loads, sys.stdin):
        runs = [timed(job["texts"], job["size"]) for _ in range(job["repeats"])]
        np.save(Path(folder) / "vectors.npy", runs[0][1])
        print(json.dumps([seconds for seconds, _ in runs]), flush=True)


if __name__ == "__main__":
    main()
