"""A chat model, an embedder and a reranker, from one command, answer a LangChain retrieval chain."""

import pytest

from tests.support.models import SMOL
from tests.support.server import serving_command

pytestmark = pytest.mark.slow

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
QUESTION = "What is the name of the lighthouse keeper's cat?"
FACTS = [
    "The lighthouse keeper's dog sleeps beside the stove.",
    "Sourdough needs a starter and a long, cool rise.",
    "The lighthouse keeper has a cat, which is named Biscuit.",
    "The lighthouse was built in 1871 from granite.",
    "Interest on the loan is paid every quarter.",
    "Cats purr at about 25 hertz.",
]


def test_one_command_answers_a_retrieval_chain(tmp_path, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    import cohere
    import ollama
    from langchain_core.output_parsers import StrOutputParser
    from langchain_core.prompts import ChatPromptTemplate
    from langchain_core.runnables import RunnablePassthrough
    from langchain_core.vectorstores import InMemoryVectorStore
    from langchain_openai import ChatOpenAI, OpenAIEmbeddings

    def best(documents):
        texts = [document.page_content for document in documents]
        ranking = cohere.ClientV2("none", base_url=url).rerank(
            model=RERANKER, query=QUESTION, documents=texts
        )
        chosen.append(texts[ranking.results[0].index])
        return chosen[-1]

    with serving_command([SMOL, EMBEDDER, RERANKER], tmp_path / "log") as (_, url):
        assert not ollama.Client(url).ps().models
        target, chosen = {"base_url": f"{url}/v1", "api_key": "none"}, []
        embeddings = OpenAIEmbeddings(model=EMBEDDER, check_embedding_ctx_length=False, **target)
        retriever = InMemoryVectorStore.from_texts(FACTS, embeddings).as_retriever(search_kwargs={"k": 3})
        chain = (
            {"context": retriever | best, "question": RunnablePassthrough()}
            | ChatPromptTemplate.from_template("{context}\n\n{question}")
            | ChatOpenAI(model=SMOL, temperature=0, max_tokens=32, **target)
            | StrOutputParser()
        )
        assert "Biscuit" in "".join(chain.stream(QUESTION)) and chosen == [FACTS[2]]
        assert [model.model for model in ollama.Client(url).ps().models] == [SMOL, EMBEDDER, RERANKER]
