# Generates and frees code of one size, so that new code reuses addresses. The permanent method
# caller_N calls generation N. Prints the generation count, and the count of distinct addresses.

require "objspace"

count = Integer(ARGV[0])
numbers = (1000...1000 + count).to_a
numbers.each do |n|
  # Makes the permanent allocations now, so that they do not take the slots of freed code.
  eval("def caller_#{n}(code) = code.call")
  Object.const_set("Generated#{n}", nil)
  Object.send(:remove_const, "Generated#{n}")
  [proc {}, 1.method(:itself)].each { |code| send("caller_#{n}", code) }
end
SPIN = "i = 0; i += 1 while i < 40_000".freeze

def generate(n)
  blank_lines = "\n" * (n % 5)
  source = [
    "class Generated#{n}; #{blank_lines}def work; #{SPIN}; end; end; Generated#{n}.new.method(:work)",
    "class Generated#{n}; #{blank_lines}-> { #{SPIN} }; end",
  ][n / 50 % 2]
  code = eval(source, TOPLEVEL_BINDING.dup, "generated_#{n}.rb")
  Object.send(:remove_const, "Generated#{n}")
  code
end

def run(n)
  code = generate(n)
  send("caller_#{n}", code)
  ObjectSpace.dump(RubyVM::InstructionSequence.of(code))[/"references":\["0x(\h+)/, 1].hex
end

addresses = numbers.map do |n|
  n % 100 == 0 ? GC.compact : GC.start
  run(n)
end
puts count, addresses.uniq.size
