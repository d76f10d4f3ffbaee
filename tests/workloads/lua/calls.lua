-- Short calls of every kind, for arg[1] CPU-seconds.
local function leaf(n) return n + 1 end
local function variadic(...) return (leaf(select("#", ...))) end
local function compare(a, b) return leaf(a) < leaf(b) end
local function protected(n) return (leaf(n)) end
local function generate() while true do coroutine.yield((leaf(1))) end end
local resume = coroutine.wrap(generate)
local proxy = setmetatable({}, { __index = function(_, n) return (leaf(n)) end })

local function middle(n)
  table.sort({ 3, 1, 2 }, compare)
  pcall(protected, n)
  resume()
  return leaf(n) + variadic(n, n) + proxy[n]
end

local function outer()
  for n = 1, 2000 do middle(n) end
end

repeat outer() until os.clock() > tonumber(arg[1])
