# A project that embeds this one gets none unless it asks.
if get_option('tests').disable_auto_if(meson.is_subproject()).disabled()
  subdir_done()
endif

# The suite 'packaging' makes builds of its own and takes minutes, so it runs only when named.
add_test_setup('quick', exclude_suites: ['packaging'], is_default: true)

test(
  'exports',
  find_program('exports.sh'),
  args: [files('../include/p2prma.h'), meson.project_build_root() / 'lib' / 'libp2prma.so'],
)

foreach folder : ['fuzz', 'model', 'packaging', 'tools']
  subdir(folder)
endforeach

# Callbacks need not use every argument.
harness_args = ['-Wno-unused-parameter', '-DPROJECT_VERSION="@0@"'.format(meson.project_version())]
harness_deps = [p2prma_dep.partial_dependency(includes: true), threads_dep, cc.find_library('m')]
bare_harness_dep = declare_dependency(
  link_with: static_library(
    'harness',
    'harness/model.c',
    'harness/peer.c',
    'harness/runner.c',
    'harness/scenario.c',
    'harness/support.c',
    'harness/target.c',
    c_args: harness_args,
    dependencies: harness_deps,
  ),
  compile_args: harness_args,
  include_directories: include_directories('harness'),
  dependencies: harness_deps,
)
harness_dep = declare_dependency(dependencies: [bare_harness_dep, p2prma_dep])
# For tests that include headers from lib/.
harness_internal_dep = declare_dependency(dependencies: [bare_harness_dep, p2prma_internal_dep])

# Each folder adds its programs here, as {'name', 'program', 'paths'} and perhaps 'suites' or 'serial'. The loop at the
# end makes the test NAME-PATH, in the suite PATH, for each path. Whatever needs an RDMA device is in the suite 'verbs'.
harness_programs = []
harness_test = {'protocol': 'tap', 'timeout': 300}
every_path = ['shm', 'tcp', 'verbs']

programs = {
  'altered_handles': ['tcp', 'verbs'],
  'atomics': every_path,
  'bad_input': every_path,
  'completions': every_path,
  'connections': every_path,
  'contexts': ['shm', 'tcp'],
  'handles': ['shm', 'tcp'],
  'mapping': ['shm'],
  'notices': every_path,
  'ordering': every_path,
  'random': every_path,
  'regions': every_path,
  'runs': every_path,
  'share_pages': every_path,
  'threads': every_path,
  'tiles': every_path,
  'transfers': every_path,
  'verbs_counts': ['verbs'],
}
foreach name, paths : programs
  harness = name == 'altered_handles' ? harness_internal_dep : harness_dep
  harness_programs += {'name': name, 'program': executable(name, name + '.c', dependencies: harness), 'paths': paths}
endforeach

foreach folder : ['cuda', 'failures', 'memory', 'promises', 'providers', 'starpu', 'stress']
  subdir(folder)
endforeach

# Tests that run alone go first, and then the long ones, so that no CPU waits at the end.
longest = ['cuda', 'failures-networks', 'failures-owners', 'pinning', 'promises-room', 'strangers']
# On verbs, these are in the suite 'siw' too.
on_iwarp = ['atomics', 'connections', 'notices', 'ordering', 'random', 'regions', 'signals', 'tiles', 'transfers']
# These run again with a device's limits shrunk, so that splitting and credits come into play.
shrunk = ['completions', 'ordering', 'random', 'tiles']
shrunk_env = {
  'TEST_PATH': 'verbs',
  'P2PRMA_VERBS_DEPTH': '8',
  'P2PRMA_VERBS_INLINE': '0',
  'P2PRMA_VERBS_MESSAGE': '4096',
  'P2PRMA_VERBS_READS': '1',
}

foreach entry : harness_programs
  serial = entry.get('serial', false)
  verbs_suites = entry['name'] in on_iwarp ? ['verbs', 'siw'] : ['verbs']
  if entry['name'] in shrunk
    test(entry['name'] + '-shrunk', entry['program'], suite: verbs_suites, env: shrunk_env, kwargs: harness_test)
  endif
  foreach path : entry['paths']
    test(
      entry['name'] + '-' + path,
      entry['program'],
      suite: (path == 'verbs' ? verbs_suites : [path]) + entry.get('suites', []),
      env: {'TEST_PATH': path},
      is_parallel: not serial,
      priority: serial ? 2 : (entry['name'] in longest).to_int(),
      kwargs: harness_test,
    )
  endforeach
endforeach

test(
  'advice',
  executable('advice', 'advice.c', dependencies: [harness_dep, cuda_dep]),
  suite: 'shm',
  env: {'LD_LIBRARY_PATH': meson.current_build_dir() / 'cuda'},
  kwargs: harness_test,
)
