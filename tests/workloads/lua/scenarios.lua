-- Reaches spin() in many ways. spin() prints its traceback, followed by those of the coroutines
-- that have resumed it, and then runs for arg[1] CPU-seconds.
local duration = tonumber(arg[1])
local load_string = loadstring or load
local resumers = {}

local function spin()
  print(debug.traceback("", 2) .. table.concat(resumers) .. "\n")
  local finish, sum = os.clock() + duration, 0
  repeat
    for i = 1, 20000 do sum = sum + i % 7 end
  until os.clock() > finish
  return sum
end

local function enter_coroutine()
  table.insert(resumers, 1, "\n\t[C]: in function 'resume'" .. debug.traceback("", 2))
end

local function run_coroutine(thread)
  enter_coroutine(); assert(coroutine.resume(thread))
  table.remove(resumers, 1)
end

function global_function() spin() end
local function local_function() spin() end
local Cart = { items = {} }
function Cart.field() spin() end
function Cart:method() spin() end
local function variadic(...) spin() return ... end
local function recurse(depth) if depth > 0 then recurse(depth - 1) else spin() end end
local function callee_of_tail_call() spin() end
local function tail_call() return callee_of_tail_call() end

global_function()
local_function()
Cart.field()
Cart:method()
variadic(1, 2, 3)
recurse(12)
tail_call()

-- Instructions between the function and its call, and a closure as the argument.
local function pass_closure() local_function(function() return duration, Cart end) end
pass_closure()
Cart.field(duration > 0 and 1 or 2, { 1, 2, duration }, #Cart.items == 0)

-- C functions that call back.
pcall(local_function)
xpcall(function() error("caught") end, function() end)
xpcall(function() pcall(function() spin() end) end, print)
local is_compared
table.sort({ 2, 1 }, function(a, b)
  if not is_compared then is_compared = spin() end
  return a < b
end)
string.gsub("a", "a", function() spin() end)

-- Metamethods and iterators.
local proxy = setmetatable({}, {
  __index = function() spin() end,
  __add = function() spin() end,
  __call = function() spin() end,
})
local _ = proxy.missing, proxy + 1
proxy()
for _ in function() spin() end do end

-- Coroutines: new, resumed after a yield, and nested.
local function yield_and_spin() coroutine.yield() spin() end
local thread = coroutine.create(function() spin() yield_and_spin() end)
run_coroutine(thread)
run_coroutine(thread)
run_coroutine(coroutine.create(function()
  pcall(function() run_coroutine(coroutine.create(local_function)) end)
end))
if jit or _VERSION ~= "Lua 5.1" then -- a yield across pcall()
  thread = coroutine.create(function() pcall(yield_and_spin) end)
  run_coroutine(thread)
  run_coroutine(thread)
end

-- Chunks: of source text, and with many instructions, locals and lines before the call.
load_string("local f = ...; f() -- secret text")(local_function)
local prefix = ("do local a = 1 end\n"):rep(150) .. ("\n"):rep(400)
load_string(prefix .. "local distant = ...\n" .. prefix .. "distant()", "@long.lua")(local_function)

if call_native then -- see embed.c
  local function called_back() spin() end
  local function calls_out() call_native(called_back) end
  calls_out()
end
