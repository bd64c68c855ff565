"""Writes a vision transformer as transformers reads it."""

from meshwright.io.files import write_json
from meshwright.models.media.export import exporting, write_tensors
from meshwright.models.vit.family import VitFamily, copy_tokenizer
from meshwright.models.vit.hub_config import config_values
from meshwright.models.vit.hub_processor import processor_values
from meshwright.models.vit.hub_tensors import hub_tensors
from meshwright.store.export_folder import ExportRequest


def export_transformers(model: VitFamily, request: ExportRequest) -> None:
    config = model.architecture
    classes = model.classes if model.has_head else []
    values = config_values(config, model.preprocessing.image_size, classes, model.multi_label)
    with exporting(model, request) as folder:
        write_json(folder / "config.json", values | {"dtype": request.dtype})
        write_json(folder / "preprocessor_config.json", processor_values(config, model.preprocessing))
        if model.reads_text:
            copy_tokenizer(model.folder, folder)
        write_tensors(model, hub_tensors(model.blueprint()), folder, request.dtype)
