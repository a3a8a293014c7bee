"""Chat formats that checkpoints do not ship, by InternVL's and LMDeploy's names."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class NamedTemplate:
    """A chat format in which each turn is a header, the content and an end token."""

    # What starts a turn, with {} for the role.
    header: str
    # The token that ends a turn, and what follows it.
    end: str
    gap: str
    # The default system message.
    system: str | None
    # What follows the BOS.
    lead: str = ""
    # Whether pictures that follow a message's only text move before it, as in InternVL's `chat()`.
    pictures_first: bool = True

    def source(self, opening: str) -> str:
        """As Jinja. `opening` is the BOS, if the tokenizer writes one."""
        turn = f"{self.header!r}.format(m.role) + m.content + {self.end + self.gap!r}"
        start, answer = repr(opening + self.lead), repr(self.header.format("assistant"))
        turns = "{% for m in messages %}{{ " + turn + " }}{% endfor %}"
        return "{{ " + start + " }}" + turns + "{{ " + answer + " if add_generation_prompt }}"


_INTERNLM = "You are an AI assistant whose name is InternLM (书生·浦语)."
_INTERNLM_IN_FULL = (
    f"{_INTERNLM}\n- InternLM (书生·浦语) is a conversational language model that is developed by "
    "Shanghai AI Laboratory (上海人工智能实验室). It is designed to be helpful, honest, and "
    "harmless.\n- InternLM (书生·浦语) can understand and communicate fluently in the language "
    "chosen by the user such as English and 中文.\n"
)
_INTERNVL2 = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，"
    "英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
_INTERNVL2_5 = (
    "你是书生·万象，英文名是InternVL，"
    "是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)

_CHATML = NamedTemplate("<|im_start|>{}\n", "<|im_end|>", "", _INTERNVL2)
# InternVL's tokenizer for Phi-3 puts a space between the BOS and the prompt.
_PHI3 = NamedTemplate("<|{}|>\n", "<|end|>", "", _INTERNVL2, lead=" ")

NAMED_TEMPLATES = {
    "Hermes-2": _CHATML,
    "internlm2": replace(_CHATML, gap="\n", system=_INTERNLM_IN_FULL),
    "internlm2-chat": _CHATML,
    "internvl-internlm2": replace(_CHATML, system=_INTERNLM),
    "internvl-phi3": replace(_PHI3, system="You are an AI assistant whose name is Phi-3."),
    "internvl2-internlm2": _CHATML,
    "internvl2-phi3": _PHI3,
    "internvl2_5": replace(_CHATML, gap="\n", system=_INTERNVL2_5),
    "phi3-chat": _PHI3,
    "phi3-vision": replace(_PHI3, gap="\n", system=None, lead="", pictures_first=False),
}
