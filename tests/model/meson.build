foreach name : ['echo', 'event', 'link', 'loop', 'ring']
  test('model-' + name, find_program('run'), args: files(name + '.pml'), suite: 'model', protocol: 'tap', timeout: 300)
endforeach
