#!/usr/bin/env bash
# Runs the kernels' GPU tests under one tool of compute-sanitizer: memcheck (the default) or racecheck.
# Further arguments replace the default choice of tests.
set -euo pipefail
cd "$(dirname "$0")/.."
tool=${1:-memcheck}
shift || true
left_out="full_device or compiles or rounding or test_the_module or test_gradients or golden_cases"
if [ "$tool" = racecheck ]; then # which, told to watch only our kernels, crashes on cuBLAS's 16-bit ones
  left_out+=" or (fused_model or fused_blocks or few_rows) and f16"
fi
[ $# -gt 0 ] || set -- tests/plugins/{scan/test_{ring,backward,scan,golden}.py,sampling,dense} \
  tests/finetune/{language/test_loss,optim/test_clipping}.py -k "not ($left_out)"

# Torch's caching allocator would hide an overrun inside one of its large blocks. cuda-bindings probes for
# functions that the driver may lack, which would count as errors; our own calls raise.
PYTORCH_NO_CUDA_MEMORY_CACHING=1 exec compute-sanitizer --tool "$tool" --error-exitcode 1 \
  --report-api-errors no --kernel-name kns=mamba3_ python -m pytest -q -m gpu "$@"
