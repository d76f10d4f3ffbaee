# At exit, prints the path of each executable mapping.

at_exit do
  File.foreach("/proc/self/maps") { |line| puts "file\t#{line.split.last}" if line =~ %r{ r-xp .* /} }
end
