"""transformers' own processor and model: the oracle for what a server should answer."""

import base64
import io

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from transformers.convert_slow_tokenizer import bytes_to_unicode

LOGPROB_TOLERANCE = 0.05


class Reference:
    def __init__(self, model, dtype=torch.float32, device="cpu"):
        self.processor = transformers.AutoProcessor.from_pretrained(model)
        if "Qwen" in type(self.processor).__name__:
            # For Qwen3.5, the auto class would rebuild the tokenizer instead of reading its file.
            self.processor.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
            # Pillow's resize, as in training. torchvision's is a level off here and there.
            self.processor.image_processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(
                model
            )
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=dtype)
        self.model.to(device)
        self._vocabulary = self.processor.tokenizer.get_vocab()
        self._characters = bytes_to_unicode()

    def inputs(self, messages, **options):
        images, turns = [], []
        for message in messages:
            content = message["content"]
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            for part in parts:
                if part["type"] == "image_url":
                    data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
                    images.append(Image.open(io.BytesIO(data)).convert("RGB"))
            parts = [part if part["type"] == "text" else {"type": "image"} for part in parts]
            turns.append({"role": message["role"], "content": parts})
        text = self.processor.apply_chat_template(turns, add_generation_prompt=True)
        inputs = self.processor(text=text, images=images or None, return_tensors="pt", **options)
        return inputs.to(self.model.device, self.model.dtype)

    def id_of(self, entry):
        """The token of an entry in a reply's logprobs."""
        return self._vocabulary["".join(self._characters[byte] for byte in entry.bytes)]

    @torch.inference_mode()
    def logprobs(self, inputs, answer_ids):
        """[answer tokens, vocabulary], with the given answer fed back."""
        answer = torch.tensor([answer_ids[:-1]], dtype=torch.long, device=self.model.device)
        pixels = {
            name: value for name, value in inputs.items() if name.startswith(("pixel", "image"))
        }
        if "image_grid_thw" in inputs:
            pixels["mm_token_type_ids"] = F.pad(inputs["mm_token_type_ids"], (0, answer.shape[1]))
        # A random model may answer with the image placeholder, which transformers would take for
        # an image's row. So the answer enters as embeddings, behind neutral ids.
        ids = torch.cat([inputs["input_ids"], torch.zeros_like(answer)], 1)

        def feed_answer(embedding, _, embedded):
            embedded[:, inputs["input_ids"].shape[1] :] = embedding.weight[answer]

        self.model.model.rope_deltas = None  # Qwen's models keep those of the last picture
        with self.model.get_input_embeddings().register_forward_hook(feed_answer):
            logits = self.model(input_ids=ids, logits_to_keep=len(answer_ids), **pixels).logits
        return logits[0].float().log_softmax(-1).cpu()

    def compare(self, messages, reply, **options):
        """The reply's log-probabilities, ours for the same tokens, and our best at each step."""
        inputs, entries = self.inputs(messages, **options), reply.choices[0].logprobs.content
        assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
        assert len(entries) == reply.usage.completion_tokens > 0
        expected = self.logprobs(inputs, [self.id_of(entry) for entry in entries])
        listed = [[entry, *entry.top_logprobs] for entry in entries]
        ids = torch.tensor([[self.id_of(entry) for entry in row] for row in listed])
        theirs = torch.tensor([[entry.logprob for entry in row] for row in listed])
        return theirs, expected.gather(1, ids), expected.max(1).values

    def check(self, messages, reply, tolerance=LOGPROB_TOLERANCE, **options):
        """Asserts that a greedy reply is the one that transformers gives."""
        theirs, ours, best = self.compare(messages, reply, **options)
        assert (theirs - ours).abs().max() < tolerance
        assert (theirs[:, 0] - best).abs().max() < tolerance


def tokens_of(reply):
    return [bytes(entry.bytes) for entry in reply.choices[0].logprobs.content]
