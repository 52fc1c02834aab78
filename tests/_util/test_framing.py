"""Control messages survive any split of their stream, and other bytes are refused."""

import pytest

from aiompi._util.framing import FramingError, MessageDecoder, encode_message


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_messages_arrive_unchanged_however_the_stream_is_split(step):
    messages = [{"text": "caf\u00e9 \udcff\n", 3: b"\0"}, [1 << 64, -(1 << 70)], None]
    data, decoder = b"".join(map(encode_message, [*messages, range(2)])), MessageDecoder()
    parts = (data[start : start + step] for start in range(0, len(data), step))
    assert [message for part in parts for message in decoder.feed(part)] == [*messages, [0, 1]]


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"Welcome", "too long"),
        (b"\0\0\0\0", "can't be read"),
        (b"\0\0\0\1\xc1", "can't be read"),
        (b"\0\0\0\3\x81\x90\0", "can't be read"),
    ],
)
def test_other_bytes_are_refused(data, problem):
    with pytest.raises(FramingError, match=problem):
        MessageDecoder(1000).feed(data)
