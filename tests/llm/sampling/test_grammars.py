"""A batch's masks against llguidance's own, computed one at a time and without slices."""

import json
import random
import threading
import time
from array import array
from types import SimpleNamespace

import numpy as np
import torch
from llguidance import LLMatcher

from chiasm.core.generation import Sampling
from chiasm_kernels.reference.sampling import rule_out
from chiasm_llm.messages import Submit
from chiasm_llm.rank.sampling.grammars import Grammars, _Vocabulary
from chiasm_llm.scheduling.sequence import SequenceState
from chiasm_llm.scheduling.step import Chunk

WORDS = [letter * n + end for letter in "aé" for n in range(2, 25) for end in ("", '"', "\\")]
TOKENS = [*(bytes([n]) for n in range(255)), *map(str.encode, WORDS), b"<stop>"]
STOP = len(TOKENS) - 1


class ByteTokenizer:
    """It notes the threads that ask it to encode."""

    def __init__(self):
        self.bytes_of, self.controls, self.threads = TOKENS.__getitem__, {"<stop>": STOP}, set()

    def encode(self, pieces):
        self.threads.add(threading.get_ident())
        return list(pieces[0].encode())


def submit(request):
    fields = {key: {"type": "string", "maxLength": 27 + request % 3} for key in ("one", "two")}
    schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
    layout = {"type": "object", "x-guidance": {"whitespace_flexible": False}}
    sampling = Sampling(grammar=f"start: %json {json.dumps(schema | layout)}")
    return Submit(request, bytes(4), bytes(8), 1, 1000, [], sampling, frozenset([STOP]))


def test_each_row_gets_its_own_mask_and_only_the_engines_thread_tokenizes():
    rng, tokenizer, submits = random.Random(0), ByteTokenizer(), list(map(submit, range(12)))
    grammars = Grammars(tokenizer, len(TOKENS), SimpleNamespace(rule_out=rule_out))
    grammars.gate(submits)
    while grammars.compiling:
        time.sleep(0.001)
        grammars.gate([])
    grammars._compiler._recompiler.shutdown()
    tokenizer.threads.clear()  # compiling tokenizes too
    plain = _Vocabulary(ByteTokenizer(), len(TOKENS)).compiled.with_slices([])
    running = {
        SequenceState(each, 64, has_state=False): LLMatcher(plain, each.sampling.grammar)
        for each in submits
    }
    while running:
        chunks = [Chunk(each, 0, 1, 0, array("i"), array("i"), True, True) for each in running]
        grammars.apply(dict(enumerate(chunks)), logits := torch.zeros(len(chunks), len(TOKENS)))
        for row, (sequence, matcher) in zip(logits, list(running.items()), strict=True):
            allowed = np.flatnonzero(row == 0).tolist()
            if matcher.is_stopped():
                assert allowed == [STOP]
                del running[sequence]
                continue
            assert allowed == np.flatnonzero(list(matcher.compute_logit_bias())).tolist()
            sequence.append(token := rng.choice(allowed))
            matcher.consume_token(token)
    assert not grammars.take_refusals()
    assert tokenizer.threads == {threading.get_ident()}
