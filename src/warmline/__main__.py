"""The `warmline` command. Its imports take as long as loading a small model, so they are staged."""

import gc
import sys


def main() -> None:
    gc.disable()  # imports make no garbage, and looking for it adds a third to their time
    typed = sys.argv[1] if len(sys.argv) > 1 else None
    if typed in ("chat", "generate"):
        from warmline.inputs.chat_template import start_renderer

        start_renderer()  # on another core, while this one imports
    from warmline.cli import main as cli

    app = cli.make_app(typed)
    gc.freeze()
    gc.enable()
    cli.main(app)


if __name__ == "__main__":
    main()
