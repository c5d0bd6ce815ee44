"""The size of a checkpoint's vision tower."""

from costmodel.specs.hf.keys import ConfigKeys

MERGED_PATCHES = 4


def vision_params(tower: ConfigKeys, text_hidden: int) -> int:
    """Parameters of the tower's layers and of the MLP that merges patches; 0 if the keys do not give its shape."""

    def size(*names: str) -> int:
        return next((tower.count(name, least=0) for name in names if name in tower), 0)

    layers = size("vt_num_hidden_layers", "depth", "num_hidden_layers")
    hidden = size("vt_hidden_size", "hidden_size")
    width = size("vt_intermediate_size", "intermediate_size")
    merged = MERGED_PATCHES * hidden
    return layers * hidden * (4 * hidden + 2 * width) + merged * (merged + text_hidden)
