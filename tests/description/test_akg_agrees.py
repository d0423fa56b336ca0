"""Where only AKG says what a description means, its real kernel is the witness."""

import pytest

from kbuild.backends.akg import AkgBackend
from kbuild.backends.base import Job
from kbuild.verify import verify
from tests.support.describe import Sketch


@pytest.mark.parametrize(("feature", "transposed"), [("sse", False), ("avx", True)])
def test_a_packed_matrix_is_laid_out_as_akg_reads_it(mindspore_python, feature, transposed):
    s = Sketch("Fused_MatMul", target_info={"arch": "x86_64", "feature": feature, "system": "linux"})
    a, b = s.input([16, 32]), s.input([56, 32] if transposed else [32, 56])
    attrs = {"transpose_a": False, "transpose_b": transposed, "pack_b": True, "dst_type": "float32"}
    description = s.parse(s.op("MatMul", a, b, shape=[16, 56], **attrs))
    product = AkgBackend("akg", {"python": mindspore_python}).compile(Job(description))
    assert verify(description, product.files) == ("verified", "")
