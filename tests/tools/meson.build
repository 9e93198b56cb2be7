isolated = find_program('isolated')
tree_env = {'SOURCE': meson.project_source_root(), 'BUILD': meson.project_build_root()}
bats_test = {'protocol': 'tap', 'timeout': 300}

foreach path : ['shm', 'tcp']
  test(
    'transfer-' + path,
    isolated,
    args: files('transfer.bats'),
    env: tree_env + {'P2PRMA_PATHS': path},
    suite: 'command',
    kwargs: bats_test,
  )
endforeach
foreach mpi : ['openmpi', 'mpich']
  test(
    'examples-' + mpi,
    isolated,
    args: files('mpi.bats'),
    env: tree_env + {'MPI': mpi},
    # Under a sanitizer they take seven times as long.
    suite: ['examples', 'no_sanitizer'],
    is_parallel: false,
    priority: 2,
    kwargs: bats_test,
  )
endforeach
foreach name : ['command', 'examples', 'manual']
  test(name, isolated, args: files(name + '.bats'), env: tree_env, suite: name, kwargs: bats_test)
endforeach

bats = find_program('bats', required: false)
if bats.found()
  test('command-verbs', bats, args: ['--tap', files('verbs.bats')], env: tree_env, suite: 'verbs', kwargs: bats_test)
  # Alone, since others of that suite take its cable down.
  test(
    'check-pair',
    bats,
    args: ['--tap', files('pair.bats')],
    env: tree_env,
    suite: 'fabrics',
    is_parallel: false,
    priority: 2,
    kwargs: bats_test,
  )
endif
