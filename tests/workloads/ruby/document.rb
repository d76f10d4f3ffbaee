# Runs RDoc on part of its own source.
#
# Usage: document.rb OUTPUT_DIRECTORY ROUNDS

require "rdoc/rdoc"

source = File.dirname($LOADED_FEATURES.grep(%r{/rdoc/rdoc\.rb\z}).first)
(1..Float(ARGV[1])).each do
  RDoc::RDoc.new.document(["--quiet", "--force-update", "--force-output", "--op", ARGV[0], "#{source}/markup"])
end
