isolated = find_program('../tools/isolated')

# For the linters. installed.bats builds it as a user would.
static_library('unload', 'unload.c', include_directories: public_include, build_by_default: false)

# Each makes builds of its own from the source tree, so one run covers every configuration of this build.
foreach name : ['aarch64', 'installed', 'source', 'debian']
  test(
    'packaging-' + name,
    isolated,
    args: files(name + '.bats'),
    env: {'SOURCE': meson.project_source_root()},
    suite: 'packaging',
    protocol: 'tap',
    timeout: 600,
  )
endforeach
