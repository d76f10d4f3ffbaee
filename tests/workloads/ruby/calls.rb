# Makes short calls of every kind, so that samples hit the pushing and popping of frames.
#
# Usage: calls.rb EXTENSION SECONDS

require ARGV[0]

def leaf(n) = n + 1

def fails
  raise ArgumentError, "", []
end

def middle
  leaf(1)
  [1, 2].reverse_each { |n| leaf(n) }
  [1, 2].reverse_each { break }
  (fails rescue nil) if rand(20) == 0
end

def main
  deadline = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) + Float(ARGV[1])
  while Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) < deadline
    Native.call do
      iteration = 0
      middle while (iteration += 1) < 1000
    end
  end
end

main
