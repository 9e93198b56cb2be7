if not verbs_found
  subdir_done()
endif

# It comes before libibverbs in the search order. LD_PRELOAD puts any other program under it too.
quirks = shared_library('quirks', 'quirks.c', dependencies: [verbs_deps, threads_dep])
foreach name : ['faults', 'pinning', 'providers', 'signals']
  program = executable(name, name + '.c', link_with: quirks, dependencies: harness_dep)
  harness_programs += {'name': name, 'program': program, 'paths': ['verbs']}
  if name == 'pinning'
    iwarp_env = {'TEST_PATH': 'verbs'}
    test('destinations', program, args: 'destinations/*', suite: 'siw', env: iwarp_env, kwargs: harness_test)
  endif
endforeach

test(
  'fabrics',
  executable('fabrics', 'fabrics.c', include_directories: '../failures', link_with: quirks, dependencies: failures_dep),
  suite: 'fabrics',
  env: {'TEST_PATH': 'verbs'},
  kwargs: harness_test,
)
