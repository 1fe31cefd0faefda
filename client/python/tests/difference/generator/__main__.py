import sys

from difference.generator.program import generate

print(generate(int(sys.argv[1])).source)
