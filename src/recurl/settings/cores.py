"""The cores that can be chosen by name, and which settings each one reads."""

from typing import NamedTuple


class CoreInfo(NamedTuple):
    path: str  # module:Class
    keywords: dict[str, str]  # for each setting that it reads, the keyword of its constructor


_COMMON = {name: name for name in ("hidden_size", "num_layers", "learn_initial_state")}
_WITH_HEADS = _COMMON | {"attention_heads": "heads"}

CORE_INFO = {
    "gru": CoreInfo("recurl.cores.recurrent:GRU", _COMMON),
    "lstm": CoreInfo("recurl.cores.recurrent:LSTM", _COMMON),
    "rnn": CoreInfo("recurl.cores.recurrent:RNN", _COMMON),
    "mingru": CoreInfo("recurl.cores.linear:MinGRU", _COMMON),
    "lru": CoreInfo("recurl.cores.linear:LRU", _COMMON),
    "transformer": CoreInfo(
        "recurl.cores.transformer:Transformer", _WITH_HEADS | {"attention_window": "window"}
    ),
    "delta": CoreInfo("recurl.cores.delta:Delta", _WITH_HEADS),
    "mixed": CoreInfo("recurl.cores.mixed:Mixed", _WITH_HEADS),
    "none": CoreInfo("recurl.cores.base:Memoryless", {}),
}
