"""A built model, called from C."""

import shutil
import subprocess

import pytest

from tests.support import arm
from tests.support.serving import MODELS, tagged

PROGRAM = r"""
#include "tagger.h"
#include "counter.h"

int main(int count, char **words) {
    tagger_t *tagger = tagger_load(words[count - 1], 2);
    if (!tagger) return puts(tagger_last_error()), 0;
    int32_t tokens[] = {1, 9, 10};
    float scale = 0.5, scores[9], sums[3], step[] = {1, 1}, total[2];
    if (tagger_run(tagger, 1, 2, tokens, &scale, scores, sums)) return 1;
    printf("%g %g %g\n", sums[0], sums[1], sums[2]);
    if (tagger_run(tagger, 1, 3, tokens, &scale, scores, sums)) puts(tagger_last_error());
    if (tagger_run(tagger, 1, 0, tokens, &scale, scores, sums)) puts(tagger_last_error());
    tagger_free(tagger);

    counter_t *one = counter_load(words[count - 1], 0), *other = counter_load(words[count - 1], 0);
    counter_t *turns[] = {one, one, other, one};
    for (int n = 0; n < 4; n++) {
        if (n == 3) counter_reset(one);
        if (counter_run(turns[n], step, total)) return 1;
        printf("%g ", total[0]);
    }
    counter_free(one), counter_free(other);
    return 0;
}
"""


def compiled(built, path, compiler="gcc", language="c"):
    command = [compiler, "-Wall", "-Wextra", "-Werror", "-I", built, f"-x{language}", "-", "-ldl", "-pthread"]
    subprocess.run([*command, "-o", path], input=PROGRAM, text=True, check=True)
    return path


def assert_serves(*command):
    sums, past_the_table, empty, totals = subprocess.check_output(command, text=True).splitlines()
    assert list(map(float, sums.split())) == tagged([[1, 9]])[1][0].tolist() and totals == "20 30 20 20 "
    assert "index out of range" in past_the_table and "n0_1 must be at least 1" in empty


@pytest.mark.parametrize(("compiler", "language"), [("gcc", "c"), ("g++", "c++")])
def test_load_run_reset_and_the_last_error(built, tmp_path, compiler, language):
    assert_serves(compiled(built, tmp_path / "program", compiler, language), built)


def test_files_of_another_build_are_named(built, tmp_path):
    program, folder = compiled(built, tmp_path / "program"), shutil.copytree(built, tmp_path / "copy")
    shutil.copy(*(next(folder.glob(f"{name}.*.safetensors")) for name in ("counter", "tagger")))
    assert b"the weights are cut, or are from another build" in subprocess.check_output([program, folder])
    shutil.copy(folder / "counter.so", folder / "tagger.so")
    assert b"the library is from another build" in subprocess.check_output([program, folder])


@pytest.mark.skipif(not arm.can_emulate(), reason="needs qemu-user and a compiler for Arm")
def test_a_model_built_for_arm(project):
    project.kernels("build", MODELS / "tagger.mindir", MODELS / "counter.mindir", "-o", "out", "--cpu=neoverse-n1")
    # The emulator shows the host's /proc/cpuinfo, so the header must not find it.
    source = "#include <stdio.h>\n#define fopen(path, mode) NULL\n" + PROGRAM.replace(
        'include "', f'include "{project.out}/'
    )
    assert_serves(*arm.arm_program(source, project.root / "program"), project.out)
