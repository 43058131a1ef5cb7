"""Reads findings back from TensorBoard's and wandb's files."""

import json
from pathlib import Path

from leakguard.report.loggers import TAG
from tests.support import wandb_history, wandb_records


def tensorboard_texts(folder):
    """[(step, Markdown)]"""
    from tensorboardX.proto.event_pb2 import Event

    texts = []
    for file in sorted(Path(folder).glob("events.out.tfevents.*")):
        data, at = file.read_bytes(), 0
        while at < len(data):  # A length and its checksum, then an event and its checksum.
            size = int.from_bytes(data[at : at + 8], "little")
            event, at = Event.FromString(data[at + 12 : at + 12 + size]), at + 16 + size
            values = (value for value in event.summary.value if value.tag.startswith(TAG))
            texts += [(event.step, value.tensor.string_val[0].decode()) for value in values]
    return texts


def wandb_tables(folder):
    """{step: [{column: value}]}"""
    tables = {}
    for row in wandb_history(folder):
        if path := row.get(f"{TAG}/path") or row.get(TAG, {}).get("path"):
            table = json.loads(next(Path(folder).rglob(Path(path).name)).read_text())
            tables[row["_step"]] = [
                dict(zip(table["columns"], x, strict=True)) for x in table["data"]
            ]
    return tables


def wandb_alerts(folder):
    return [record.alert for record in wandb_records(folder) if record.HasField("alert")]
