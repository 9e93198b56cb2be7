# Built so that the tests can run them; never installed.
foreach name : ['put_signal', 'pipeline']
  executable(name, name + '.c', c_args: strict_warnings, dependencies: p2prma_dep)
endforeach

foreach mpi, package : {'openmpi': 'ompi-c', 'mpich': 'mpich'}
  mpi_dep = dependency(package, required: get_option('examples'), include_type: 'system')
  if not mpi_dep.found()
    continue
  endif
  foreach name : ['mpi_ring', 'halo', 'node_table']
    executable(name + '-' + mpi, name + '.c', c_args: strict_warnings, dependencies: [p2prma_dep, mpi_dep])
  endforeach
endforeach

starpu_dep = dependency('starpu-1.3', required: get_option('examples'), include_type: 'system', disabler: true)
transfer_layer_dep = declare_dependency(
  link_with: static_library(
    'transfer',
    'starpu/transfer.c',
    c_args: strict_warnings,
    dependencies: [p2prma_dep, starpu_dep, threads_dep],
  ),
  include_directories: 'starpu',
  dependencies: [p2prma_dep, starpu_dep, threads_dep],
)
# Debian builds StarPU-MPI on Open MPI.
graphs_deps = [transfer_layer_dep, cc.find_library('m')]
foreach package : ['starpumpi-1.3', 'ompi-c', 'openblas']
  graphs_deps += dependency(package, required: get_option('examples'), include_type: 'system', disabler: true)
endforeach
executable(
  'graphs',
  'starpu/chain.c',
  'starpu/cholesky.c',
  'starpu/graph.c',
  'starpu/layers.c',
  'starpu/main.c',
  'starpu/stencil.c',
  c_args: strict_warnings,
  dependencies: graphs_deps,
)
