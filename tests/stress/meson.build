footprint = files('footprint.c')

# 'measures' marks those that count a process's memory, or take gigabytes: a sanitizer would upset either.
stress_programs = {
  'cycles': {'measures': true, 'sources': footprint},
  # Emulation is too slow for it. With a device: TEST_PATH=verbs build/tests/stress/huge
  'huge': {'measures': true, 'paths': ['shm', 'tcp']},
  'memory': {},
  'scale': {'measures': true, 'sources': [footprint, 'insides.c']},
  'soak': {},
  'strangers': {'sources': [footprint, 'insides.c'], 'paths': ['shm', 'tcp']},
}
if verbs_found
  stress_programs += {'rdma_strangers': {'sources': footprint, 'paths': ['verbs']}}
endif
foreach name, details : stress_programs
  program = executable(name, name + '.c', details.get('sources', []), dependencies: harness_internal_dep)
  harness_programs += {
    'name': name,
    'program': program,
    'paths': details.get('paths', every_path),
    'suites': details.get('measures', false) ? ['no_sanitizer'] : [],
    'serial': name == 'huge',
  }
endforeach

small_puts = ''
if cc.has_header('valgrind/callgrind.h')
  small_puts = executable('small_puts', 'small_puts.c', dependencies: [p2prma_dep, threads_dep])
endif
test(
  'put-instructions',
  find_program('count-instructions'),
  args: [small_puts, get_option('optimization')],
  suite: ['verbs', 'no_sanitizer'],
  is_parallel: false,
  priority: 2,
  timeout: 300,
)

user_program = executable('user_program', 'user_program.c', dependencies: p2prma_dep)
foreach path : every_path
  options = 'paths=' + path + (path == 'verbs' ? '' : ' interface=lo')
  test('user_program-' + path, user_program, args: options, suite: path, timeout: 120)
  test(
    'valgrind-' + path,
    find_program('under-valgrind'),
    args: [user_program, options],
    suite: [path, 'no_sanitizer'],
    priority: 1,
    timeout: 300,
  )
endforeach
