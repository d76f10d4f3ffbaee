# Consumes CPU time in each scenario, and prints the `caller_locations` of each.
#
# Usage: scenarios.rb EXTENSION SECONDS_PER_SCENARIO

require ARGV[0]
Warning[:experimental] = false
SECONDS = Float(ARGV[1])

def spin
  stack = caller_locations.map { |location| [location.label, location.path, location.lineno].join("\t") }
  $stdout.syswrite("stack\t#{stack.join("\t")}\n")
  deadline = Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) + SECONDS
  while Process.clock_gettime(Process::CLOCK_THREAD_CPUTIME_ID) < deadline
    iteration = 0
    iteration += 1 while iteration < 5000
  end
end

def recurse(depth)
  return spin if depth == 0

  recurse(depth - 1)
end

def through_native(depth)
  return spin if depth == 0

  Native.call { through_native(depth - 1) }
end

module Billing
  module Taxed
    def taxed = yield
  end

  class Base
    def total = spin
  end

  class Shop < Base
    include Taxed
    200.times { |n| instance_variable_set(:"@setting#{n}", "secret") }

    def self.open = new(true)

    def initialize(busy)
      spin if busy
    end

    def total
      [1].each do
        [2].map { taxed { super() } }
      end
    end
    alias sum total

    def +(_other) = spin
    def method_missing(*) = spin
    define_method(:defined) { spin }

    def matches
      "a" =~ /a/ # moves the method's entry behind the special variables
      spin
    end

    def create_lambda = -> { spin }
    def evaluates = eval("[1].each { spin }", binding, "evaluated.rb", 7)
  end

  def self.run = spin
end

Named = Class.new do
  @before_its_name = "secret"
  def work = spin
end

class Größe
  def 計算 = spin
end

def handles
  raise ArgumentError
rescue ArgumentError
  spin
end

def ensures
  catch(:out) do
    throw :out
  ensure
    spin
  end
end

def classes
  Billing::Shop.open
  shop = Billing::Shop.new(false)
  shop.sum
  shop + 1
  shop.absent
  shop.defined
  shop.matches
  shop.create_lambda.call
  shop.evaluates
  shop.instance_eval { spin }
  Billing.run
  Named.new.work
  Class.new { def nameless = spin }.new.nameless
  def shop.singleton = spin
  shop.singleton
  Größe.new.計算
end

def others
  (1..3).each_slice(3).sort_by { spin }
  1.tap { spin }
  handles
  ensures
  eval("def long(n)\n#{"n += 1\n" * 3000}spin\nend", binding, "/nowhere/größe.rb")
  long(0)
end

def concurrent
  [1, 2, 3].map { |depth| Thread.new { recurse(depth) } }.each(&:join)
  Fiber.new { recurse(4) }.resume
  Enumerator.new { |out| out << spin }.next
  Process.wait(fork { recurse(5) })
  ractor = Ractor.new { recurse(6) }
  ractor.respond_to?(:join) ? ractor.join : ractor.take
end

class Body
  spin
end
recurse(500)
through_native(2)
through_native(150)
classes
others
GC.compact
classes
concurrent
