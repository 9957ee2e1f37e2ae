"""Times both recipes against stock and the peers; see docs/performance.md."""

from mmgpuaug.bench.suite import main

if __name__ == '__main__':
    main()
