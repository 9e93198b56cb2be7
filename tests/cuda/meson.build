if not cuda_found
  test('cuda', find_program('sh'), args: ['-c', 'echo "1..0 # SKIP this build has no cuda.h"'], protocol: 'tap')
  subdir_done()
endif

stand_in = shared_library(
  'cuda',
  'stand_in.c',
  soversion: 1,
  c_args: '-Wno-unused-parameter',
  dependencies: [cuda_dep, threads_dep],
)
cuda_programs = {
  'cuda': {'sources': ['driver.c', 'lists.c', 'pointers.c', 'regions.c', 'transfers.c'], 'paths': every_path},
  'cuda-ipc': {'sources': ['ipc.c'], 'paths': ['shm']},
}
foreach name, details : cuda_programs
  program = executable(
    name,
    'buffers.c',
    details['sources'],
    link_with: stand_in,
    dependencies: [harness_internal_dep, cuda_dep],
  )
  harness_programs += {'name': name, 'program': program, 'paths': details['paths']}
endforeach

if is_variable('lossy_perf')
  test(
    'cuda-perf',
    python,
    args: [files('../../perf/tests/test_tool.py'), 'Cuda'],
    env: {
      'TEST_PATH': 'shm',
      'PERF': p2prma_perf.full_path(),
      'LOSSY_PERF': lossy_perf.full_path(),
      'LD_LIBRARY_PATH': meson.current_build_dir(),
    },
    depends: [p2prma_perf, lossy_perf, stand_in],
    suite: 'perf',
    is_parallel: false,
    priority: 2,
    timeout: 300,
  )
endif
