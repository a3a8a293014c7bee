"""Chat formats that checkpoints do not ship, by InternVL's and LMDeploy's names."""

from dataclasses import dataclass, replace

# `opening` is the BOS token, if the tokenizer has one.
SOURCE = """\
{{- opening + lead -}}
{%- if system and messages[0].role != "system" -%}
    {%- set messages = [{"role": "system", "content": system}] + messages -%}
{%- endif -%}
{%- for message in messages -%}
    {{- header.replace("ROLE", message.role) + message.content + end + gap -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- header.replace("ROLE", "assistant") -}}
{%- endif -%}
"""


@dataclass(frozen=True)
class NamedTemplate:
    """The variables of `SOURCE`."""

    header: str
    # The token that ends a turn, and what follows it.
    end: str
    gap: str
    # The default system message.
    system: str | None
    lead: str = ""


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

_CHATML = NamedTemplate("<|im_start|>ROLE\n", "<|im_end|>", "", _INTERNVL2)
# InternVL's tokenizer for Phi-3 puts a space between the BOS and the prompt.
_PHI3 = NamedTemplate("<|ROLE|>\n", "<|end|>", "", _INTERNVL2, lead=" ")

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
    "phi3-vision": replace(_PHI3, gap="\n", system=None, lead=""),
}
