import itertools

import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from raypar.llm.detokenizer import Detokenizer

LETTERS = "ab é🙂"
PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b"]
BYTE_FALLBACK = transformers.LlamaTokenizer(vocab={piece: at for at, piece in enumerate(PIECES)}, merges=[])


@settings(derandomize=True, deadline=None, max_examples=500)
@given(whole=st.text(LETTERS, max_size=20), stops=st.lists(st.text(LETTERS, max_size=3), max_size=3), data=st.data())
def test_pieces_join_to_the_text_before_the_first_stop_however_tokens_cut_it(whole, stops, data):
    encoded = whole.encode()
    cuts = sorted({0, len(encoded), *data.draw(st.lists(st.integers(0, len(encoded))))})
    vocabulary = [encoded[start:stop] for start, stop in itertools.pairwise(cuts)] + [b"ab"]
    text = Detokenizer(lambda ids: b"".join(vocabulary[each] for each in ids).decode(errors="replace"), stops, [-1])
    pieces = [text.add(token) for token in range(len(vocabulary) - 1) if not text.stopped] + [text.finish()]
    ends = [(whole.find(each) + len(each), whole.find(each)) for each in stops if each and each in whole]
    assert "".join(pieces) == (whole[: min(ends)[1]] if ends else whole) and text.stopped == bool(ends)


def test_half_a_character_at_the_end_is_shown_as_a_whole_decode_would():
    text = Detokenizer(lambda ids: bytes(ids).decode(errors="replace"), [])
    assert [text.add(97), text.add(0xF0), text.finish()] == ["a", "", "\ufffd"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(prompt=st.text(LETTERS, min_size=1, max_size=4), answer=st.text(LETTERS + "\n", max_size=8))
def test_with_byte_fallback_the_text_is_the_tokenizers_own(prompt, answer):
    def decode(ids):
        return BYTE_FALLBACK.backend_tokenizer.decode(ids)

    before, whole = (BYTE_FALLBACK(each).input_ids for each in (f"a{prompt}", f"a{prompt}{answer}"))
    text = Detokenizer(decode, [], before, range(3, 259))
    assert "".join([*map(text.add, whole[len(before) :]), text.finish()]) == answer
