"""Build a model whose vision tower comes from timm, such as Gemma 3n, on a PC that has no timm.

Text never passes through the tower, so an empty one takes its place. The export copies its weights as they are.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES


class EmptyTower(transformers.PreTrainedModel):
    _supports_sdpa = True

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.post_init()


def _from_timm(config: Any) -> list[type]:
    inner = (getattr(config, name, None) for name in config.sub_configs)
    return [type(each) for each in inner if each and MODEL_MAPPING_NAMES.get(each.model_type) == "TimmWrapperModel"]


def auto_class(config: Any) -> Any:
    kinds = _from_timm(config)
    if not kinds or transformers.utils.is_timm_available():
        return transformers.AutoModelForImageTextToText

    def emptied() -> AbstractContextManager[Any]:
        """AutoModel.register would last for the whole process, and so empty the towers of a script's own models."""
        return mock.patch.dict(transformers.MODEL_MAPPING._extra_content, dict.fromkeys(kinds, EmptyTower))

    class WithoutTimm(transformers.AutoModelForImageTextToText):
        @classmethod
        def from_config(cls, *args: Any, **options: Any) -> Any:
            with emptied():
                return super().from_config(*args, **options)

        @classmethod
        def from_pretrained(cls, *args: Any, **options: Any) -> Any:
            with emptied():
                return super().from_pretrained(*args, **options)

    return WithoutTimm
