# Converts POD to text and to a manual page, then encodes and decodes it as JSON, until killed.
use strict;
use JSON::PP;
use Pod::Man;
use Pod::Text;

my $json = JSON::PP->new->canonical;
while (1) {
    for my $class (qw(Pod::Man Pod::Text)) {
        my $parser = $class->new;
        $parser->output_string(\my $text);
        $parser->parse_file($INC{'JSON/PP.pm'});
        $json->decode($json->encode({ lines => [split /\n/, $text] }));
    }
}
