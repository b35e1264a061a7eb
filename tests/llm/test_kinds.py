"""`LLM` with embedding models, cross-encoders, encoder-decoders and images, against their own libraries."""

import base64
import io
import pickle

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import raypar
from raypar.llm import images

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "A cat sat.",
    "",
    "  Ünïcode, and [SEP] too 🙂 ",
    "word " * 600,
    *(f"Text {'again ' * at}" for at in range(40)),
]


def save_vision_model(folder):
    """A tiny LLaVA with a real processor, whose tokens are a few letters."""
    import tokenizers

    letters = ["<pad>", "<s>", "</s>", "<image>", *"abcdefghijklmnopqrstuvwxyzĠ"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    names = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "pad_token": "<pad>",
        "extra_special_tokens": {"image_token": "<image>"},
    }
    parts = "{% for part in each.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names),
        patch_size=8,
        chat_template="{% for each in messages %}<s>" + parts + "</s>{% endfor %}<s>",
    )
    sizes = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes["initializer_range"] = 0.3
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(vocab_size=len(letters), **sizes),
        vision_config=transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes),
        image_token_index=3,
    )
    torch.manual_seed(0)
    model = transformers.LlavaForConditionalGeneration(config).eval()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


def picture(seed):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(20, 30, 3), dtype=np.uint8))


def url_of(image, kind="PNG"):
    image.save(file := io.BytesIO(), kind)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(file.getvalue()).decode()}"


def chat_with(*shown, text="what is it"):
    return [
        {
            "role": "user",
            "content": [*({"type": "image", "image": each} for each in shown), {"type": "text", "text": text}],
        }
    ]


def own_tokens(model, processor, chat, count):
    inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt")
    return model.generate(**inputs, max_new_tokens=count, eos_token_id=None, suppress_tokens=[3])[0, -count:].tolist()


@pytest.mark.parametrize("layout", ["tp=2,dp=2", "tp=2,pp=2"])
def test_chats_with_images_and_without_share_a_batch_and_no_pages(world, tmp_path, layout):
    model, processor = save_vision_model(tmp_path)
    llm = raypar.LLM(world.with_layout(layout), tmp_path, cache_bytes=1 << 13 + (layout == "tp=2,dp=2") + 1)
    chats = [chat_with(picture(0)), chat_with(picture(1)), chat_with(), chat_with(picture(2), picture(0))] * 2
    options = {"max_new_tokens": 20, "temperature": 0, "stop_tokens": [], "logit_bias": {3: -100}}
    found = [each.tokens for each in llm.generate(chats, **options)]
    assert found == [own_tokens(model, processor, each, 20) for each in chats] and found[0] != found[1]
    assert llm.generate(chat_with(url_of(picture(1))), **options)[0].tokens == found[1]
    with pytest.raises(raypar.UsageError, match="special tokens"):
        llm.generate(chat_with(picture(0), text="a<image></s>"))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["http://127.0.0.1:9/cat.png"], "No file or address is fetched"),
        ([__file__], "No file or address is fetched"),
        (["data:image/png;base64,AAAA"], "damaged"),
        ([url_of(picture(0))[:200]], "damaged"),
        ([url_of(picture(0), "TIFF")], "none of PNG"),
        ([picture(0)] * 17, "limit is 16"),
        ([url_of(Image.new("1", (8000, 8000)))], "more than 50,000,000 pixels"),
    ],
    ids=range(7),
)
def test_images_past_the_limits_are_refused(given, words):
    with pytest.raises(raypar.UsageError, match=words):
        images.in_parts(chat_with(*given))


def test_an_image_of_16_bits_keeps_its_shades():
    shades = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    (message,), _ = images.in_parts(chat_with(url_of(shades)))
    assert np.array(message["content"][0]["image"]).tolist() == [[0, 100, 255]]


def test_an_encoder_decoder_writes_what_transformers_does(world):
    name, texts = "google/flan-t5-small", ["Translate to German: Good morning.", "What is the capital of France?"]
    found = raypar.LLM(world, name).generate(texts, temperature=0, max_new_tokens=8)
    model, tokenizer = (
        transformers.T5ForConditionalGeneration.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    expected = model.generate(**tokenizer(texts, padding=True, return_tensors="pt"), max_new_tokens=8)
    assert [each.text for each in found] == tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_embeddings_and_scores_are_those_of_sentence_transformers(world):
    from sentence_transformers import CrossEncoder, SentenceTransformer

    llm = pickle.loads(pickle.dumps(embedder := raypar.LLM(world, EMBEDDER)))
    expected = SentenceTransformer(EMBEDDER, device="cpu").encode(TEXTS)
    np.testing.assert_allclose(llm.embed(TEXTS), expected, atol=1e-5)
    np.testing.assert_allclose(llm.embed(TEXTS[0]), expected[0], atol=1e-5)
    assert np.linalg.norm(llm.embed(TEXTS[0], dimensions=9)) == pytest.approx(1) and not len(llm.embed([]))
    for wrong, words in (
        (lambda: embedder.generate("a"), "does not generate"),
        (lambda: llm.embed([None]), "no string"),
    ):
        with pytest.raises(raypar.UsageError, match=words):
            wrong()
    scores = raypar.LLM(world.with_layout("dp=2,pp=2"), RERANKER).rerank("Where is the cat?", TEXTS)
    expected = CrossEncoder(RERANKER, device="cpu").predict([("Where is the cat?", each) for each in TEXTS])
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_every_pooling_with_a_dense_layer_and_a_prompt(world, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    from raypar.llm.model_tasks import POOLINGS

    pooling = modules.Pooling(384, tuple(reversed(POOLINGS.values())), include_prompt=False)
    steps = [modules.Transformer(EMBEDDER, max_seq_length=20), pooling, modules.Dense(6 * 384, 16)]
    theirs = SentenceTransformer(modules=steps, prompts={"query": "Find this: "}, device="cpu")
    theirs.save(str(tmp_path), create_model_card=False)
    llm = raypar.LLM(world.with_layout("tp=2,pp=2"), tmp_path)
    for name in (None, "query"):
        np.testing.assert_allclose(
            llm.embed(TEXTS, prompt_name=name), theirs.encode(TEXTS, prompt_name=name), atol=1e-5
        )
