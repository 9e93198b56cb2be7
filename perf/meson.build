# The comparison's programs are not built here: perf/compare compiles them against the libraries that it finds.
jansson_dep = dependency('jansson', required: false)
if not jansson_dep.found()
  warning('p2prma-perf is not built: it needs Jansson (libjansson-dev)')
  subdir_done()
endif

perf_deps = [p2prma_dep, jansson_dep, threads_dep, cc.find_library('m'), cuda_dep]
perf_sources = files(
  '../tools/command/handle.c',
  '../tools/command/size.c',
  '../tools/command/stream.c',
  'adapters/p2prma_adapter.c',
  'adapters/p2prma_engine.c',
  'tool/mailbox.c',
  'tool/main.c',
  'tool/options.c',
  'tool/report.c',
  'workloads/arrays.c',
  'workloads/buffers.c',
  'workloads/events.c',
  cuda_found ? 'workloads/gpu.c' : 'workloads/gpu_absent.c',
  'workloads/kinds.c',
  'workloads/lists.c',
  'workloads/regions.c',
  'workloads/round_trips.c',
  'workloads/scatter.c',
  'workloads/session.c',
  'workloads/stream.c',
  'workloads/tasks.c',
  'workloads/threads.c',
  'workloads/worker.c',
)
p2prma_perf = executable(
  'p2prma-perf',
  perf_sources,
  c_args: [strict_warnings, '-DRMA_ADAPTER="adapters/p2prma_adapter.h"'],
  include_directories: include_directories('../lib', '../tools/command'),
  dependencies: perf_deps,
  install: true,
  install_rpath: command_rpath,
)
install_data(
  'p2prma-perf.bash',
  rename: 'p2prma-perf',
  install_dir: get_option('datadir') / 'bash-completion' / 'completions',
)

python = find_program('python3', required: get_option('tests'))
if not python.found()
  subdir_done()
endif

# The tool over a library that loses a byte, to show that every test's check can fail.
lossy_perf = executable(
  'lossy-perf',
  'tests/lossy.c',
  objects: p2prma_perf.extract_all_objects(recursive: false),
  c_args: strict_warnings,
  link_args: '-Wl,--wrap=p2prma_' + ',--wrap=p2prma_'.join(['put', 'get', 'put_signal', 'fetch_add', 'submit']),
  dependencies: perf_deps,
)

# Both processes of a run spin, so nothing runs beside them. But TwoSides mostly waits, and once is enough for that.
foreach entry : [
  ['CommandLine', 'shm', 'perf'],
  ['Output', 'shm', 'perf'],
  ['Checks', 'shm', 'perf'],
  ['Workloads', 'shm', 'perf'],
  ['Workloads', 'tcp', 'perf'],
  ['TwoSides', 'shm', ['perf', 'no_sanitizer']],
  ['TwoSides', 'tcp', ['perf', 'no_sanitizer']],
  ['OnDevice', 'verbs', 'verbs'],
]
  test(
    'perf-@0@-@1@'.format(entry[0].to_lower(), entry[1]),
    python,
    args: [files('tests/test_tool.py'), entry[0]],
    env: {'TEST_PATH': entry[1], 'PERF': p2prma_perf.full_path(), 'LOSSY_PERF': lossy_perf.full_path()},
    depends: [p2prma_perf, lossy_perf],
    suite: entry[2],
    is_parallel: entry[0] in ['CommandLine', 'TwoSides'],
    priority: entry[0] in ['CommandLine', 'TwoSides'] ? 1 : 2,
    timeout: 300,
  )
endforeach

test(
  'perf-compare',
  python,
  args: ['-B', files('tests/test_compare.py')],
  env: {'BUILD': meson.global_build_root()},
  depends: p2prma_perf,
  suite: ['compare', 'no_sanitizer'],
  is_parallel: false,
  priority: 2,
  timeout: 300,
)
