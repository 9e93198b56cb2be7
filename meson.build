project(
  'p2prma',
  'c',
  version: '0.1.0',
  license: 'BSD-3-Clause',
  meson_version: '>=0.61',
  default_options: ['c_std=gnu2x', 'warning_level=2', 'buildtype=debugoptimized'],
)

add_project_arguments('-D_GNU_SOURCE', language: 'c')
cc = meson.get_compiler('c')
threads_dep = dependency('threads')

# For all but the tests. CI makes them errors.
strict_warnings = cc.get_supported_arguments(
  '-Wshadow',
  '-Wformat=2',
  '-Wmissing-prototypes',
  '-Wstrict-prototypes',
  '-Wundef',
  '-Wvla',
  '-Wwrite-strings',
)

install_headers('include/p2prma.h', 'include/p2prma_inline.h')
subdir('lib')
subdir('tools')
subdir('perf')
subdir('docs')
subdir('tests')
