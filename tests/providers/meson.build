if not verbs_found
  subdir_done()
endif

# It comes before libibverbs in the search order. LD_PRELOAD puts any other program under it too.
quirks = shared_library('quirks', 'quirks.c', dependencies: [verbs_deps[0], threads_dep])
test(
  'providers-verbs',
  executable('providers', 'providers.c', link_with: quirks, dependencies: harness_dep),
  suite: 'verbs',
  env: {'TEST_PATH': 'verbs'},
  kwargs: harness_test,
)
