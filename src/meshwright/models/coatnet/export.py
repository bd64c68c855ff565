"""Writes a CoAtNet as timm reads it. transformers opens the same folder, through timm."""

from meshwright.io.files import write_json
from meshwright.models.coatnet.family import CoAtNetModel
from meshwright.models.coatnet.timm import config_values, timm_tensors
from meshwright.models.media.export import exporting, write_tensors
from meshwright.store.export_folder import ExportRequest


def export_timm(model: CoAtNetModel, request: ExportRequest) -> None:
    values = config_values(model.description.architecture, model.preprocessing, model.classes)
    if model.multi_label:
        values["problem_type"] = "multi_label_classification"
    with exporting(model, request) as folder:
        write_json(folder / "config.json", values)
        write_tensors(model, timm_tensors(model.blueprint()), folder, request.dtype)
