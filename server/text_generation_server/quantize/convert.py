"""The conversion of a whole model: check everything, quantize, and assemble the checkpoint."""

import shutil
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from loguru import logger

from text_generation_server.checkpoint import files
from text_generation_server.checkpoint.weights import RESCALED_KEY
from text_generation_server.quantize import readers
from text_generation_server.quantize.formats.awq import AwqWriter
from text_generation_server.quantize.formats.compressed_tensors import CompressedTensorsWriter
from text_generation_server.quantize.formats.exl2 import Exl2Writer
from text_generation_server.quantize.formats.gptq import GptqWriter
from text_generation_server.quantize.formats.writer import NamedTensors, Writer
from text_generation_server.quantize.job import Job
from text_generation_server.quantize.legacy_config import with_legacy_keys
from text_generation_server.quantize.options import Calibration, FormatName, Options
from text_generation_server.quantize.output import check_output, staged, write_json, write_weights
from text_generation_server.quantize.records import check_records
from text_generation_server.quantize.rtn import RTN_WARNING, rtn_tensors
from text_generation_server.quantize.source import SourceModel

_WRITERS: dict[FormatName, type[Writer]] = {
    FormatName.EXL2: Exl2Writer,
    FormatName.GPTQ: GptqWriter,
    FormatName.AWQ: AwqWriter,
    FormatName.COMPRESSED_TENSORS: CompressedTensorsWriter,
}


def convert(
    model_id: str, revision: str | None, output: Path, options: Options, overwrite: bool = False
) -> None:
    """Writes a quantized copy of a dense model as the directory `output`."""
    output = output.resolve() if output.name in ("", "..") else output
    check_output(output, overwrite)
    writer_type, calibration = _WRITERS[options.format], options.calibration
    writer_type.check(options)
    if calibration and calibration.file and not calibration.file.is_fifo():
        check_records(calibration.file)  # Refuse a bad file before the model is downloaded.
    source = SourceModel.open(model_id, revision)
    writer = writer_type(options, source)
    job = Job(source, writer, calibration) if calibration else None
    with staged(output, overwrite, job.identity if job else None) as workspace:
        if job:
            replaced, quantized = job.run(workspace)
        else:
            logger.info(f"Rounding {model_id} to {writer.description}")
            logger.warning(RTN_WARNING)
            replaced, quantized = set(), rtn_tensors(source, writer)
        if source.mtp_module:
            logger.info("The MTP head is copied as it is stored")
        directory = workspace.checkpoint
        if writer.settings_file is not None:
            write_json(directory / writer.settings_file, writer.settings)
        present = files.list_names(source.directory)
        for name in files.text_files(present) | present.intersection(files.OLDER_TOKENIZER_FILES):
            (directory / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source.directory / name, directory / name)
        tensors = writer.merge_modules(chain(_dense_tensors(source, writer, replaced), quantized))
        config, tensors = writer.arrange(_config(source, writer, calibration), tensors)
        write_json(directory / files.CONFIG, config)
        write_weights(directory, tensors, writer.stem, writer.for_transformers)
        divergences = job.held_out.report(directory) if job else []
    logger.info(f"Wrote {output}")
    written = readers.Written(source, options, writer.stored_scheme)
    for line in (*readers.report(written), *divergences):
        logger.info(line)


def _config(source: SourceModel, writer: Writer, calibration: Calibration | None) -> dict[str, Any]:
    config = with_legacy_keys(source.config, source.decoder)
    config["quantization_config"] = writer.settings
    if calibration:
        config[RESCALED_KEY] = calibration.scaling
    return config | {
        key: "float16" for key in ("torch_dtype", "dtype") if config.get(key) == "float32"
    }


def _dense_tensors(source: SourceModel, writer: Writer, replaced: Collection[str]) -> NamedTensors:
    projections = [*source.projections, *(source.head.projections if writer.quantizes_head else ())]
    biases = {f"{projection.module}.bias" for projection in projections}
    exact = source.exact_vectors()
    for name, tensor in source.tensors_besides(projections):
        if name in replaced:
            continue
        if name in exact and tensor.dtype == torch.float32:
            yield name, tensor
        else:
            yield name, tensor.to(torch.half if name in biases else writer.dense_type(tensor.dtype))
    yield from source.mtp_tensors()
    yield from (item for item in writer.placeholders().items() if item[0] not in replaced)
