"""A store laid out as `ollama pull` leaves it."""

import json
from hashlib import sha256
from pathlib import Path


class OllamaStore:
    def __init__(self, folder):
        self.folder = folder
        (folder / "blobs").mkdir(parents=True)

    def add(self, name, **layers):
        """Each layer is a file, text, or a value to write as JSON. Returns the manifest's file."""
        path, _, tag = name.rpartition(":")
        defaults = ["registry.ollama.ai", "library"][: 2 - path.count("/")]
        manifest = self.folder.joinpath("manifests", *defaults, path, tag)
        manifest.parent.mkdir(parents=True, exist_ok=True)
        fields = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": self._blob("docker.container.image.v1+json", {"model_format": "gguf"}),
            "layers": [self._blob(f"ollama.image.{kind}", v) for kind, v in layers.items()],
        }
        manifest.write_text(json.dumps(fields))
        return manifest

    def _blob(self, kind, value):
        if isinstance(value, Path):
            data = value.read_bytes()
        else:
            data = (value if isinstance(value, str) else json.dumps(value)).encode()
        digest = sha256(data).hexdigest()
        (self.folder / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {
            "mediaType": f"application/vnd.{kind}",
            "digest": f"sha256:{digest}",
            "size": len(data),
        }
