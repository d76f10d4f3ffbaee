-- Generates and frees chunks of equal shape, so that they reuse each other's addresses. The line of
-- each call is the number in the names of the function and of its chunk, minus 1000.
local load_string = loadstring or load
local template = "local t = {} function t.generated_%d() local s = 0 " ..
  "for i = 1, 200000 do s = s + i %% 7 end end%s t.generated_%d()"
for n = 1001, 1200 do
  local source = template:format(n, ("\n"):rep(n - 1001), n)
  local name = "@a/directory/that/makes/the/name/a/long/string/generated_" .. n .. ".lua"
  local chunk = load_string(source, name)
  print(chunk)
  chunk()
  chunk = nil
  collectgarbage()
end
