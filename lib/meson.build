verbs_deps = [
  dependency('libibverbs', required: get_option('verbs')),
  dependency('librdmacm', required: get_option('verbs')),
]
verbs_found = verbs_deps[0].found() and verbs_deps[1].found()

# Only the header: the driver is found at run time.
cuda_args = ['-isystem', get_option('toolkit') / 'include']
cuda_found = cc.has_header_symbol('cuda.h', 'cuMemAdvise_v2', args: cuda_args, required: get_option('cuda'))
cuda_dep = declare_dependency(
  compile_args: cuda_args,
  dependencies: cc.has_function('dlopen') ? [] : cc.find_library('dl'),
)

origin_sources = '''attach burst calls check connection dial direct failure gpu_mapping issue list map peer post queue
  reply retire submit wake'''
verbs_sources = '''accept buffer call cell choose connect connection device group move open pin question queue_pair
  resume stream window work'''
folders = {
  'base': 'address copy counters descriptor error handle interfaces options tile wire',
  'gpu': cuda_found ? 'cuda gpu' : 'absent gpu',
  'memory': 'chunk heap intervals pages share slots store view',
  'origin': origin_sources,
  'owner': 'execute inbox kinds memory overlap owner region session',
  'path': 'listener network path',
  'path/shm': 'connect stream trial',
  'path/tcp': 'connect stream',
  'path/verbs': verbs_found ? verbs_sources : 'absent',
  'progress': 'event loop readiness service wait',
}
sources = files('context.c')
foreach folder, names : folders
  foreach name : names.split()
    sources += files(folder / name + '.c')
  endforeach
endforeach

link_deps = [threads_dep]
if verbs_found
  link_deps += verbs_deps
endif
if cuda_found
  link_deps += cuda_dep.partial_dependency(link_args: true, links: true)
endif

public_include = include_directories('../include')
internal_include = [public_include, include_directories('.')]

# The static library is merged from machine code. Vectorising a structure's fields stalls the loads that follow.
tuning = cc.get_supported_arguments('-fno-lto', '-mtls-dialect=gnu2', '-fno-plt', '-fno-tree-slp-vectorize')

internal = static_library(
  'p2prma-internal',
  sources,
  c_args: [strict_warnings, '-DP2PRMA_VERSION="@0@"'.format(meson.project_version()), tuning],
  include_directories: internal_include,
  dependencies: [link_deps, cuda_found ? cuda_dep : []],
  gnu_symbol_visibility: 'hidden',
  pic: true,
)

# dlclose() must not unmap the code of a context's thread. This also goes to whatever links the static library.
never_unload = '-Wl,-z,nodelete'
version_script = meson.current_source_dir() / 'p2prma.map'
shared = shared_library(
  'p2prma',
  link_whole: internal,
  dependencies: link_deps,
  link_args: ['-Wl,--version-script=' + version_script, never_unload],
  link_depends: version_script,
  version: '1.0.0',
  install: true,
)

# One object whose inner names are local, so that they can't clash with a program's.
merged = custom_target(
  'merged',
  input: internal,
  output: 'merged.o',
  command: [cc.cmd_array(), '-r', '-nostdlib', '-o', '@OUTPUT@', '-Wl,--whole-archive', '@INPUT@'],
)
localized = custom_target(
  'localized',
  input: merged,
  output: 'p2prma.o',
  command: [find_program('objcopy'), '--localize-hidden', '@INPUT@', '@OUTPUT@'],
)
static = static_library('p2prma', localized, dependencies: link_deps, link_language: 'c', pic: true, install: true)

p2prma_dep = declare_dependency(link_with: shared, include_directories: public_include)
p2prma_static_dep = declare_dependency(
  link_with: static,
  link_args: never_unload,
  include_directories: public_include,
  dependencies: link_deps,
)
p2prma_internal_dep = declare_dependency(
  link_with: internal,
  include_directories: internal_include,
  dependencies: link_deps,
)
meson.override_dependency('p2prma', p2prma_dep)

import('pkgconfig').generate(
  shared,
  name: 'p2prma',
  libraries_private: [link_deps, never_unload],
  description: 'Point-to-point remote memory access over RDMA verbs, shared memory and TCP',
)
