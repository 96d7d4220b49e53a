"""Loading a job's model, and the digest that tells it from another."""

import hashlib

import numpy as np
import onnx

from clserve.jobs.planning.model import load_model
from tests.jobs.samples import classifier, photos, saved, write

WITH_A_FUNCTION = """
<ir_version: 9, opset_import: ["": 17, "local": 1]>
model (float[N, 2] x) => (float[N, 2] y) { y = local.Shift(x) }
<domain: "local", opset_import: ["": 17]>
Shift (a) => (b) { w = Constant <value = float[2] {0, 0}> () b = Add(a, w) }
"""


def test_external_weights_count_wherever_the_model_names_them(tmp_path):
    proto = onnx.parser.parse_model(WITH_A_FUNCTION)
    proto.functions[0].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.zeros(2, np.float32)))
    external = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0, "convert_attribute": True}
    model = str(saved(proto, tmp_path / "m.onnx", **external))
    before = load_model(model, "NCHW")
    (tmp_path / "w.bin").write_bytes(np.ones(2, np.float32).tobytes())
    after = load_model(model, "NCHW")
    assert after.op != before.op
    assert after.digest != before.digest


def test_the_digest_is_a_hash_of_the_files_hashes(tmp_path):
    saved(classifier(), tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0, location="m.data")
    hashes = b"".join(hashlib.sha256((tmp_path / name).read_bytes()).digest() for name in ("m.onnx", "m.data"))
    assert load_model(str(tmp_path / "m.onnx"), "NCHW").digest == hashlib.sha256(hashes).hexdigest()


def test_a_job_parses_its_model_once(run, tmp_path, monkeypatch):
    model, parse, parsed = saved(classifier(), tmp_path / "m.onnx"), onnx.ModelProto.FromString, []
    monkeypatch.setattr(onnx.ModelProto, "FromString", lambda content: parsed.append(content) or parse(content))
    assert run(model, write(tmp_path / "in", photos(3)), mean=0.5, batch_size=2).done == 3
    assert parsed.count(model.read_bytes()) == 1
    assert len(parsed) <= 2  # the op also parses its own graph, which has no weights
