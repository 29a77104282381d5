"""Embeds and reranks through LangChain's and Cohere's own clients, on real weights.

Needs `pip install langchain-openai cohere`. Usage: python tests/long/embedding_clients.py
"""

import sys
from pathlib import Path

import cohere
import numpy as np
import openai
import pytest
import tiktoken
from langchain_openai import OpenAIEmbeddings
from tokenizers import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from serving import MODEL, serving

QUERY = "What causes the tides?"
TEXTS = ["Bread needs time to rise.", "The Moon pulls on the sea.", "The ferry left late."]


def check_langchain():
    with serving("sentence-transformers/all-MiniLM-L6-v2", threads=1) as server:
        settings = {"model": MODEL, "base_url": f"{server.url}/v1", "api_key": "-"}
        client = OpenAIEmbeddings(**settings, check_embedding_ctx_length=False)
        index = np.array(client.embed_documents(TEXTS))
        assert index.shape == (3, 384)
        assert (index @ client.embed_query(QUERY)).argmax() == 1

        # tiktoken would download OpenAI's vocabulary, so GPT-2's stands in for it.
        gpt2 = Tokenizer.from_pretrained("distilbert/distilgpt2")

        class Encoding:
            def encode_ordinary(self, text):
                return gpt2.encode(text).ids

        tiktoken.encoding_for_model = lambda model: Encoding()
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            OpenAIEmbeddings(**settings).embed_documents(TEXTS)


def check_cohere():
    with serving("cross-encoder/ms-marco-MiniLM-L6-v2", threads=1) as server:
        for kind in (cohere.Client, cohere.ClientV2):
            client = kind(api_key="-", base_url=server.url)
            reply = client.rerank(model=MODEL, query=QUERY, documents=TEXTS, top_n=2)
            first, second = reply.results
            assert first.index == 1
            assert first.relevance_score > second.relevance_score


if __name__ == "__main__":
    check_langchain()
    check_cohere()
    print("Both clients work.")
