"""LangChain's Ollama classes, unchanged. Needs `pip install langchain-ollama`."""

import pydantic
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM

import encoders
import tiny
from serving import saying, serving_config
from warmline.runtime.options import Options
from warmline.server.catalog import ServedModel
from warmline.server.service import ServiceConfig

CALL = '<tool_call>\n{"name": "Answer", "arguments": {"ok": true}}\n</tool_call>'


class Answer(pydantic.BaseModel):
    """Says whether it is so."""

    ok: bool


def test_chat_tools_reasoning_schemas_and_embeddings(tmp_path):
    chat = tiny.save_llama(tmp_path / "chat", max_position_embeddings=2048)
    (chat / "chat_template.jinja").write_text(tiny.TEMPLATE + "{# </think> #}")
    options = Options(state_dir=tmp_path / "state", threads=1)
    sources = {"chat": chat, "vectors": encoders.save_model("bert", tmp_path / "vectors")}
    models = [ServedModel(str(source), [name], options) for name, source in sources.items()]
    with serving_config(ServiceConfig(models, options)) as server:
        common = {"base_url": server.url, "validate_model_on_init": True}
        short = {"model": "chat", "temperature": 0, "num_predict": 6, "num_ctx": 1024, **common}
        reply = ChatOllama(**short, keep_alive="10m").invoke("Hi")
        assert reply.usage_metadata["output_tokens"] == 6
        assert "".join(piece.content for piece in ChatOllama(**short).stream("Hi")) == reply.content
        assert OllamaLLM(**short).invoke("Hi") == reply.content

        server._loaded, llm = models[0].loaded, ChatOllama(model="chat", reasoning=True, **common)
        with saying(server, f"<think>hm</think>{CALL}"):
            called = llm.bind_tools([Answer]).invoke("Hi")
        assert called.additional_kwargs["reasoning_content"] == "hm"
        ((call),) = called.tool_calls
        assert call["args"] == {"ok": True}
        history = [HumanMessage("Hi"), called, ToolMessage("Done.", tool_call_id=call["id"])]
        with saying(server, "<think></think>Yes."):
            assert llm.bind_tools([Answer]).invoke(history).content == "Yes."
        with saying(server, '<think></think>{"ok": true}'):
            assert llm.with_structured_output(Answer).invoke("Hi") == Answer(ok=True)

        embeddings = OllamaEmbeddings(model="vectors", **common)
        vectors = embeddings.embed_documents(["a cat", "a dog"])
        assert embeddings.embed_query("a dog") == vectors[1] != vectors[0]
        assert sum(x * x for x in vectors[0]) == pytest.approx(1)
