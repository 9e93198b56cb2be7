test(
  'starpu-graphs',
  isolated,
  args: files('graphs.bats'),
  env: tree_env,
  suite: ['examples', 'no_sanitizer'],
  is_parallel: false,
  kwargs: bats_test,
)

# Without StarPU, the tests above say that they are skipped.
program = executable(
  'transfers',
  'transfers.c',
  dependencies: [harness_dep, get_variable('transfer_layer_dep', disabler())],
)
if not is_disabler(program)
  harness_programs += {'name': 'starpu-transfers', 'program': program, 'paths': every_path}
endif
