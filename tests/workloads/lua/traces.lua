-- LuaJIT compiles each loop to a trace that inlines its callees. The branch makes it take a snapshot.
local values = { 1, 2, 3 }

local function inner(n)
  if n * n < values[1] then error("unreachable") end
  values[2] = math.sin(n) + math.cos(n + values[3])
end

local function middle(n)
  inner(n)
  return n
end

local function direct()
  for n = 1, 100000 do middle(n) end
end

local function protected()
  for n = 1, 100000 do pcall(middle, n) end
end

repeat direct() protected() until os.clock() > tonumber(arg[1])
assert(require("jit.util").traceinfo(1))
