graphs_tests = files('graphs.bats')
test(
  'starpu-graphs',
  isolated,
  args: ['--filter-tags', '!verbs', graphs_tests],
  env: tree_env,
  suite: ['examples', 'no_sanitizer'],
  is_parallel: false,
  kwargs: bats_test,
)
if bats.found()
  test(
    'starpu-graphs-verbs',
    bats,
    args: ['--tap', '--filter-tags', 'verbs', graphs_tests],
    env: tree_env,
    suite: 'verbs',
    kwargs: bats_test,
  )
endif

# Without StarPU, the tests above say that they are skipped.
program = executable(
  'transfers',
  'transfers.c',
  dependencies: [harness_dep, get_variable('transfer_layer_dep', disabler())],
)
if not is_disabler(program)
  # It runs on verbs too, but StarPU's spinning workers make that slow under emulation.
  harness_programs += {'name': 'starpu-transfers', 'program': program, 'paths': ['shm', 'tcp']}
endif
