"""What the other packages may use of `models`, besides its public names."""

from burnjax.models.assets import IMAGE_PROCESSOR, PROCESSOR_FILES
from burnjax.models.config_json import without_labels
from burnjax.models.embedder import EmbedderConfig
from burnjax.models.family import FAMILIES, label_fields, token_fields
from burnjax.models.hub import Pretrained, find_pretrained, holds_run
from burnjax.models.origin import Base, Origin, origin_of, with_origin
from burnjax.models.saving import family_and_config
from burnjax.models.sentence_transformers import text_settings
from burnjax.models.transcription import transcripts
from burnjax.models.whisper_generation import DETECTED
