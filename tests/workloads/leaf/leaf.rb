def leaf
  finish = Process.times.utime + 0.5
  10000.times {} while Process.times.utime < finish
end

def caller_of_leaf = leaf

caller_of_leaf
