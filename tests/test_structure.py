import ast
from pathlib import Path

import warmline

SOURCE = Path(warmline.__file__).parent
# A part may import only from the layers above its own.
LAYERS = (
    {"errors", "outputs", "machine", "progress", "program", "lora", "worker"},
    {"options", "sampling_params", "models"},
    {"text", "weights"},
    {"storage"},
    {"engine"},
    {"backends", "drafters"},
    {"loading"},
    {"registry", "starting", "batches"},
    {"service"},
    {"chat"},
    {"session", "server"},
    {"api"},
    {"measure", "fitting", "__init__"},
    {"cli"},
    {"__main__"},
)


def test_imports_point_one_way():
    depth = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    for file in SOURCE.rglob("*.py"):
        part = Path(file.relative_to(SOURCE).parts[0]).stem
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("warmline"):
                imported = (node.module.split(".")[1:] or ["__init__"])[0]
                assert imported == part or depth[imported] < depth[part], f"{file}: {node.module}"
