"""Tiny random sequence classifiers in the format of `transformers`."""

import json
import string

from tests.factories import WORDS

MAX_TOKENS = 64
_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation


def save_tiny_classifier(
    directory, model_type="bert", labels=("Negative", "NEUTRAL", "very good"), **settings
):
    """Save a classifier and a tokenizer of its kind. `settings` are further keys of its config."""
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification

    tokenizer = _build_tokenizer(model_type)
    sizes = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer),
        max_position_embeddings=MAX_TOKENS + (2 if "roberta" in model_type else 0),
        initializer_range=0.3,
        id2label=dict(enumerate(labels)),
        **{"hidden_dim" if model_type == "distilbert" else "intermediate_size": 32},
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("pad", "bos", "eos")},
        **sizes | settings,
    )
    torch.manual_seed(0)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def update_config(directory, **values):
    """Overwrite keys of the `config.json` in `directory`."""
    file = directory / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


def pickle_weights(directory):
    """Replace `model.safetensors` with `pytorch_model.bin`."""
    import torch
    from safetensors.torch import load_file

    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()


def _build_tokenizer(model_type):
    from transformers import BertTokenizer, GPT2Tokenizer, RobertaTokenizer, XLMRobertaTokenizer

    def index_pieces(pieces):
        return {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}

    if model_type in ("xlm-roberta", "deberta-v2"):
        pieces = [*_SPECIAL_TOKENS, "▁", *_CHARACTERS, *(f"▁{word}" for word in WORDS)]
        return XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])
    if model_type in ("roberta", "gpt2"):
        tokenizer_class = RobertaTokenizer if model_type == "roberta" else GPT2Tokenizer
        return tokenizer_class(vocab=index_pieces([*_SPECIAL_TOKENS, "Ġ", *_CHARACTERS]), merges=[])
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, *_CHARACTERS]
    return BertTokenizer(vocab=index_pieces([*pieces, *(f"##{letter}" for letter in _CHARACTERS)]))
