"""What tells one job's model from another's."""

import numpy as np
import onnx

from clserve.jobs.model import load_model
from tests.jobs.samples import saved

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
